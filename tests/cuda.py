"""Building CUDA programs with NVIDIA's compiler and headers, from its wheels."""

from tests.wheels import installed


def toolkit():
    return next(installed("cuda").glob("**/nvidia/cu13"))


def with_driver(build, source, library, *flags):
    return build(source, f"-I{toolkit()}/include", library, f"-Wl,-rpath,{library.parent}", *flags)


def with_runtime(build, source, linkage, *more_flags):
    """`linkage` is "static" or "shared"."""
    lib = toolkit() / "lib"
    runtime = ["-cudart=static"] if linkage == "static" else ["-cudart=none", "-l:libcudart.so.13"]
    flags = ["-arch=all-major", f"-L{lib}", f"-Xlinker=-rpath={lib}", *runtime, *more_flags]
    return build(source, *flags, compiler=str(toolkit() / "bin/nvcc"))
