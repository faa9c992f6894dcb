"""Tells the program's own code from the libraries that it only calls. Time in those is charged to their callers."""

import re

_SYSTEM = re.compile(
    r"\[vdso\]|(ld-linux|lib(c|m|mvec|dl|rt|pthread|gcc_s|gfortran|stdc\+\+|c\+\+|c\+\+abi|[atl]san))[-.](so|x86|aarch64|\d).*"
)
_SUPPORT = re.compile(
    r"lib(c?blas|(scipy_)?openblas\w*|flexiblas|blis|s?t?atlas|(sca)?lapacke?|mkl_\w+|armpl\w*|nvpl_\w+|sci_\w+|essl\w*"
    r"|fftw3\w*|gsl(cblas)?|hdf5\w*|p?netcdff?|z|zstd|bz2|lzma|numa|tcmalloc\w*|jemalloc|tbbmalloc\w*|atomic|quadmath"
    r"|imf|svml|intlc|irc|ifcore(mt)?|ifport|amdlibm|flang\w*|nvf|nvc\w*|cu(blas(Lt)?|fft|sparse|solver|dnn\w*|rand)"
    r")[-._].*"
)
_SYSTEM_HEADER = re.compile(r"/usr/(include|lib/gcc|lib/llvm[^/]*)/|.*/include/c\+\+/")
_RESERVED = re.compile(r"std::|_start$|_IO_|_dl_|_gfortran_|__(?!.*_MOD_|pyx_)")


def is_system(file_name: str) -> bool:
    """Whether a file is the loader, the C library or a language's runtime."""
    return bool(_SYSTEM.fullmatch(file_name))


def is_support(file_name: str) -> bool:
    """Whether a file is the system's, or a common library for numerics, I/O or memory."""
    return is_system(file_name) or bool(_SUPPORT.fullmatch(file_name))


def is_borrowed(function: str, source_path: str) -> bool:
    """Whether a function in one of the program's files came from a system header or a static system library."""
    return bool(_SYSTEM_HEADER.match(source_path) or _RESERVED.match(function))
