"""Open a file of any format that `read` takes. One module lists the arrays of each format."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py

from numpyro_ino.io.readers.arrays import DataFile, Refusal, reporting_damage
from numpyro_ino.io.readers.formats import hdf5, matlab, netcdf, npz, pytorch


@contextmanager
def open_file(path: Path) -> Iterator[DataFile]:
    """Yield the file, whose format is told by its contents and not by its suffix."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a directory or a device. Give the path of one data file.")
    with ExitStack() as stack:
        handle = stack.enter_context(path.open("rb"))
        header = handle.read(128)
        with reporting_damage(path):
            if header.startswith(b"PK"):
                archive = stack.enter_context(zipfile.ZipFile(handle))
                tensors = any(name.endswith("/data.pkl") for name in archive.namelist())
                file = pytorch.describe(path, mmap=True) if tensors else npz.describe(path, archive)
            elif header[2:].startswith(pytorch.LEGACY_MAGIC):
                file = pytorch.describe(path, mmap=False)
            elif header.startswith((b"CDF\x01", b"CDF\x02")):
                file = netcdf.describe_classic(path, stack)
            elif h5py.is_hdf5(path):
                root = stack.enter_context(h5py.File(path, "r"))
                file = hdf5.describe(path, root)
                if header.startswith(b"MATLAB"):
                    file = matlab.describe_v73(file)
                elif netcdf.is_netcdf4(file):
                    file = netcdf.describe_netcdf4(file, stack)
            elif header[124:] in (b"\x00\x01IM", b"\x01\x00MI"):
                file = matlab.describe_v5(path, handle, "<" if header.endswith(b"IM") else ">")
            elif header.startswith(b"CDF\x05"):
                raise Refusal(f"{path} is netCDF's CDF-5. Convert it with `nccopy -k netCDF-4`.")
            else:
                known = "an HDF5, MATLAB, netCDF, PyTorch or .npz file"
                raise Refusal(
                    f"{path} is {f'not {known}' if header else 'empty'}. "
                    "Save the data with numpy.savez(path, x=inputs, y=outputs)."
                )
        yield file
