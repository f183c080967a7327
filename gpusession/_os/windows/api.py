"""The Win32 calls that the standard library lacks. Each raises OSError when it fails."""

import ctypes
import sys
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from typing import Any

assert sys.platform == "win32"

# Our own instances, so that these prototypes change nothing for other users of ctypes.
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_INVALID_HANDLE = HANDLE(-1).value


class Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", c_uint64), ("event", HANDLE))


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", c_void_p), ("inherit", BOOL))


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
    )


class JobLimits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", c_uint64 * 6), ("memory", c_size_t * 4))


def _check(result: Any, function: object, arguments: object) -> Any:
    if not result or result == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _declare(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes, function.errcheck = result, arguments, _check
    return function


CURRENT_PROCESS = HANDLE(-1)

assign_to_job = _declare(_kernel.AssignProcessToJobObject, BOOL, HANDLE, HANDLE)
close_handle = _declare(_kernel.CloseHandle, BOOL, HANDLE)
create_directory = _declare(_kernel.CreateDirectoryW, BOOL, LPCWSTR, c_void_p)
create_file = _declare(
    _kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE
)
create_job = _declare(_kernel.CreateJobObjectW, HANDLE, c_void_p, LPCWSTR)
get_user_name = _declare(_security.GetUserNameW, BOOL, LPWSTR, c_void_p)
lock_file = _declare(_kernel.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
parse_security = _declare(
    _security.ConvertStringSecurityDescriptorToSecurityDescriptorW,
    BOOL,
    *(LPCWSTR, DWORD, c_void_p, c_void_p),
)
set_file_time = _declare(_kernel.SetFileTime, BOOL, HANDLE, c_void_p, c_void_p, c_void_p)
set_job_information = _declare(
    _kernel.SetInformationJobObject, BOOL, HANDLE, c_int, c_void_p, DWORD
)
unlock_file = _declare(_kernel.UnlockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, c_void_p)
