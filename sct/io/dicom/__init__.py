"""DICOM image series, structure sets and registration objects."""
