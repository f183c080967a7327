"""Makes bash report a failure that a later command of the same pipeline would hide.

`set -o pipefail` would change what a line does: in `yes | prepare && train`, the `SIGPIPE` that
ends `yes` would keep `train` from running. So the line runs as it is, and a trap looks at each
pipeline that has ended. It writes what it finds where the job's Python processes write their
reports.
"""

import os

# Left out are pipelines in functions and in sourced files, such as conda's `activate`, and those in
# `$(...)`, whose output is a pipe. A subshell inherits the DEBUG trap but not the EXIT trap.
_TRAPS = r"""
_gpusession_check() {
    local last=${@: -2:1} code;
    if [[ $_gpusession_shell != "$BASH_SUBSHELL" ]]; then
        _gpusession_shell=$BASH_SUBSHELL;
        trap '{ _gpusession_check "${PIPESTATUS[@]}" "$_"; } 2>/dev/null' EXIT;
    fi;
    if [[ $# -gt 2 && $last == 0 && ${#FUNCNAME[@]} == 1 && ! -p /dev/stdout ]]; then
        for code in "${@:1:$#-1}"; do
            if [[ $code != 0 && $code != 141 && -f ${GPUSESSION_JOB-} ]]; then
                builtin echo "{\"pipeline\": $code}" >> "$GPUSESSION_JOB";
            fi;
        done;
    fi;
};
_gpusession_shell=;
set -T;
trap '{ _gpusession_check "${PIPESTATUS[@]}" "$_"; } 2>/dev/null' DEBUG;
"""


def with_checked_pipelines(argv: list[str]) -> list[str]:
    """Returns the command that runs a line of a jobs file, given as `[shell, "-c", line]`."""
    shell, flag, line = argv
    if "|" not in line or os.path.basename(shell) != "bash":
        return argv
    # On one line, so that bash's own messages still say "line 1".
    return [shell, flag, " ".join([*_TRAPS.split(), line])]
