"""Builds the native kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("draftwire/engine/backends/cpu/kernels")

kernels = Extension(
    "draftwire.engine.backends.cpu.kernels._native",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # A multiply and an add are fused only where the source says so, or results would depend on the compiler.
    # On Zen 3, a four-row tile takes up to a fifth longer when its loop is not aligned.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-falign-loops=64", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    # Without a compiler the install still succeeds, and the services need --runner torch.
    optional=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
