"""Builds the null GPU for the CUDA build of torch that this interpreter has. It needs g++ and nm."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
_REPLACED = re.compile(r"(__)?cuda[A-Z]|cublas|nccl[A-Z]|cu(?!File)[A-Z]")


def build(folder):
    """Build the library into `folder`, and return the variables under which a new process uses it."""
    headers = [f"-I{path}" for path in _header_folders()]
    own, rest, library = folder / "own.o", folder / "rest.cc", folder / "libcuda.so.1"
    _run("g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-r", *headers, *sorted(SOURCES.glob("*.cc")), "-o", own)
    missing = sorted(_needed(headers) - _symbols("--defined-only", own))
    rest.write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in missing))
    _run("g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name},-Bsymbolic", own, rest, "-ldl", "-o", library)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to(library.name)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


def _needed(headers):
    """The functions that torch imports, and all of the driver's, which Triton and others look up by name."""
    libraries = [_folder_of("torch") / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES]
    imported = set(filter(_REPLACED.match, _symbols("--dynamic", "--undefined-only", *libraries)))
    driver = re.findall(
        r"CUresult +(cu\w+)", _run("g++", "-E", "-P", *headers, "-include", "cuda.h", "-xc", os.devnull)
    )
    return imported | {*driver, *(re.sub(r"_v\d$", "", name) for name in driver)}


def _header_folders():
    """The runtime's wheel has CUDA's headers, but for a few that they include. Triton's has those."""
    runtime = [header.parent for header in _folder_of("nvidia").glob("*/include/cuda_runtime_api.h")]
    return [*runtime, _folder_of("triton") / "backends" / "nvidia" / "include"]


def _folder_of(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise RuntimeError(f"The null GPU needs a CUDA build of torch, which brings the package {package!r}.")
    return Path(next(iter(spec.submodule_search_locations)))


def _symbols(*arguments):
    return {line.split()[0].partition("@")[0] for line in _run("nm", "--portability", *arguments).splitlines() if line}


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Cannot build the null GPU: {command[0]} failed.\n{done.stderr}")
    return done.stdout
