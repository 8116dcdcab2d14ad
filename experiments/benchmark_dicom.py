"""Times reading and writing a 512×512×200 DICOM series beside SimpleITK.

python experiments/benchmark_dicom.py
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from timing import isolated, side_by_side

import sct
from sct.reports.tables import markdown

SHAPE, REPEATS = (200, 512, 512), 5
Work = Callable[[], tuple[int, None]]


def write_series(folder: Path) -> None:
    """Also checks that both libraries read the same values back."""
    hu = np.random.default_rng(0).integers(-1000, 2000, SHAPE, np.int16)
    sct.save(sct.Volume(hu.T, np.diag([-1.0, -1.0, 2.0, 1.0])), folder)
    np.testing.assert_array_equal(sct.load(folder).data.T, hu)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(itk_series(folder)[0]), hu)


def itk_series(folder: Path, headers: bool = False) -> tuple[sitk.Image, sitk.ImageSeriesReader]:
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(folder)))
    reader.SetMetaDataDictionaryArrayUpdate(headers)
    return reader.Execute(), reader


def sct_read(folder: Path) -> Work:
    return lambda: (len([sct.load(folder)]), None)


def itk_read(folder: Path) -> Work:
    return lambda: (len([sitk.GetArrayFromImage(itk_series(folder)[0])]), None)


def sct_write(folder: Path) -> Work:
    volume = sct.load(folder)
    return lambda: (1, sct.save(volume, tempfile.mkdtemp(dir=folder.parent)))


def itk_write(folder: Path) -> Work:
    """Slice by slice with its header, which is how SimpleITK writes a series."""
    image, reader = itk_series(folder, headers=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()

    def work() -> tuple[int, None]:
        output = tempfile.mkdtemp(dir=folder.parent)
        for index in range(image.GetDepth()):
            plane = image[:, :, index]
            # Its GDCM is older than SyntheticData, and fails on that tag.
            for key in set(reader.GetMetaDataKeys(index)) - {"0008|001c"}:
                plane.SetMetaData(key, reader.GetMetaData(index, key))
            writer.SetFileName(f"{output}/{index}.dcm")
            writer.Execute(plane)
        return 1, None

    return work


def main() -> None:
    table = [["Work", "sct (s)", "SimpleITK (s)", "sct peak (GB)", "SimpleITK peak (GB)"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "series")
        isolated(write_series, folder)
        for name, setups in {"Read": (sct_read, itk_read), "Write": (sct_write, itk_write)}.items():
            results = side_by_side(setups, folder, REPEATS)
            table.append([name, *(f"{result[i]:.2f}" for i in (0, 2) for result in results)])
    print(markdown(table))


if __name__ == "__main__":
    main()
