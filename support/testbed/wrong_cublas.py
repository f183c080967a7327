"""A cuBLAS of another release, as an old toolkit on the library path would supply."""

import subprocess

from testbed.standin.build import compiler

SOURCE = """
int cublasGetProperty(int part, int *value) { *value = (int[]){10, 1, 243}[part]; return 0; }
"""


def build(folder, name):
    library = folder / "old-toolkit" / name
    library.parent.mkdir()
    (source := folder / "cublas.c").write_text(SOURCE)
    subprocess.run(
        [*compiler(), "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", library, source], check=True
    )
    return library
