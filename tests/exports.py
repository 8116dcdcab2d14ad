"""DICOM objects as a clinic's systems might export them, built without sct's own writer."""

import copy
import tarfile

import numpy as np
from pydicom import Dataset, dcmwrite, uid
from pydicom.dataset import FileMetaDataset

FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])
FRAME, STUDY = "1.2.3.4", "1.2.3.5"


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def instance(sop_class, modality, **values):
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), Modality=modality)
    dataset.update(values)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def series(volume, intercept=-1024, **values):
    """A dataset for each index along the last axis, with unsigned pixels."""
    lps, spacing, series_uid = FLIP @ volume.affine, volume.spacing_mm, uid.generate_uid()
    datasets = []
    for index in range(volume.data.shape[2]):
        dataset = instance(
            uid.CTImageStorage,
            "CT",
            SpecificCharacterSet="ISO_IR 100",
            PatientName="Müller^Test",
            PatientID="P1",
            PatientBirthDate="19500101",
            PatientPosition="HFS",
            StudyInstanceUID=STUDY,
            FrameOfReferenceUID=FRAME,
            SeriesInstanceUID=series_uid,
            SeriesNumber=1,
            InstanceNumber=(index * 5) % 7,
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            ImagePositionPatient=decimals((lps @ [0, 0, index, 1])[:3]),
            ImageOrientationPatient=decimals((lps[:3, :2] / spacing[:2]).T),
            PixelSpacing=decimals(spacing[[1, 0]]),
            SliceThickness=9,
            KVP=125,
            ConvolutionKernel="Ram-Lak",
            RescaleSlope=1,
            RescaleIntercept=intercept,
        )
        dataset.update(values)
        dataset.private_block(0x0011, "vendor", create=True).add_new(1, "LO", "secret")
        set_pixels(dataset, (volume.data[:, :, index].T - intercept).astype(np.uint16))
        datasets.append(dataset)
    return datasets


def set_pixels(dataset, pixels):
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)


def enhanced(datasets):
    """The same slices as one multi-frame image."""
    whole = copy.deepcopy(datasets[0])
    whole.SOPClassUID = uid.EnhancedCTImageStorage

    def group(dataset, *keywords):
        for keyword in keywords:
            whole.pop(keyword, None)
        return [item(**{keyword: dataset[keyword].value for keyword in keywords})]

    whole.SharedFunctionalGroupsSequence = [
        item(
            PixelMeasuresSequence=group(datasets[0], "PixelSpacing", "SliceThickness"),
            PlaneOrientationSequence=group(datasets[0], "ImageOrientationPatient"),
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=group(dataset, "ImagePositionPatient"),
            PixelValueTransformationSequence=group(dataset, "RescaleSlope", "RescaleIntercept"),
        )
        for dataset in datasets
    ]
    set_pixels(whole, np.stack([dataset.pixel_array for dataset in datasets]))
    return [whole]


def structure_set(structures, frame=FRAME):
    """`structures` maps a name to its type and its contours, each (n, 3) in LPS mm."""
    numbered = list(enumerate(structures.items(), 1))
    return instance(
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for n, (name, _) in numbered
        ],
        RTROIObservationsSequence=[
            item(ReferencedROINumber=n, RTROIInterpretedType=kind) for n, (_, (kind, _)) in numbered
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=n,
                ContourSequence=[
                    item(ContourGeometricType="CLOSED_PLANAR", ContourData=decimals(contour))
                    for contour in contours
                ],
            )
            for n, (_, (_, contours)) in numbered
        ],
    )


def registration(frame, matrices):
    """`matrices` maps a frame of reference to its LPS matrix into `frame`."""

    def entry(source, matrix):
        steps = [item(FrameOfReferenceTransformationMatrix=decimals(matrix))]
        return item(
            FrameOfReferenceUID=source, MatrixRegistrationSequence=[item(MatrixSequence=steps)]
        )

    entries = [entry(*pair) for pair in matrices.items()]
    return instance(
        uid.SpatialRegistrationStorage,
        "REG",
        FrameOfReferenceUID=frame,
        RegistrationSequence=entries,
    )


def export(datasets, folder, prefix="IM"):
    """Under names that are out of order and have no extension."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(0).permutation(len(datasets))
    for number, dataset in zip(numbers, datasets, strict=True):
        dcmwrite(folder / f"{prefix}{number}", dataset, enforce_file_format=True)
    return folder


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder
