"""Writing a safetensors file."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from verl_ext.checkpoint.files import as_os_error


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write the tensors, even ones that share memory, and give the file the permissions of its folder."""
    unshared = {}
    seen: set[int] = set()
    for name, tensor in tensors.items():  # safetensors refuses two names for one tensor, as a tied head has
        unshared[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    with as_os_error():
        save_file(unshared, path, metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
