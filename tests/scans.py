"""Drawn scans and rasters, and generators for them."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import rasterio
import torch
from helpers import photo, write
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from cyca.models.checkpoints.format import GeneratorCard, GeneratorCheckpoint, Intensities
from cyca.models.generators import GeneratorShape, build_generator

PATIENT = "Quixotte^Dulcinea"
AFFINE = np.array([[0, -0.8, 0, 30], [0.7, 0, 0, -12], [0, 0, 2.5, 4], [0, 0, 0, 1]])


def generator(name="g.safetensors", channels=(1, 1), levels=None, out_levels=None, shift=0.0, family="light"):
    """The light one starts as the identity. It then adds `shift`, where -1 and 1 are the range's ends."""
    sizes = {"norm": "none", "depth": 0} if family == "light" else {"depth": 1}
    shape = GeneratorShape(family=family, width=4, in_channels=channels[0], out_channels=channels[1], **sizes)
    network = build_generator(shape).initialise(0)
    with torch.no_grad():
        network.head.bias.zero_()[-2 - channels[1] : -2] = shift
    ranges = Intensities(input_range=levels, output_range=out_levels or levels)
    write(name, GeneratorCheckpoint(network, GeneratorCard(architecture=shape, preprocessing=ranges)).to_bytes())
    return name


def values(*shape, low=0, high=1000, dtype=np.int16, seed=0):
    """Smooth in its last two axes."""
    planes = [photo(*shape[-2:], 1, seed + index) for index in range(int(np.prod(shape[:-2])))]
    grain = np.random.default_rng(seed).random(shape)
    return (low + (high - low) * (np.reshape(planes, shape) + grain) / 256).astype(dtype)


def dicom(path, stored, series="1.2.3", **attributes):
    data = pydicom.Dataset()
    data.file_meta = pydicom.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    data.SOPClassUID, data.SeriesInstanceUID, data.StudyInstanceUID = CTImageStorage, series, "1.2"
    data.set_pixel_data(stored, "MONOCHROME2", attributes.pop("BitsStored", 16))
    data.SOPInstanceUID = generate_uid(entropy_srcs=[str(path)])
    data.update({"PatientName": PATIENT, "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "PixelSpacing": [0.7, 0.8]})
    data.update(attributes)
    data.save_as(write(path, b""), enforce_file_format=True)
    return Path(path)


def nifti(path, array, affine=AFFINE, scaling=None):
    image = nibabel.Nifti1Image(array, affine)
    image.header.set_slope_inter(*scaling or (None, None))
    image.header["descrip"] = PATIENT
    nibabel.save(image, write(path, b""))


def raster(path, bands, left=4e5, names=None, **profile):
    count, height, width = bands.shape
    place = {"crs": "EPSG:25832", "transform": rasterio.Affine(10, 0, left, 0, -10, 5e6), "dtype": bands.dtype}
    with rasterio.open(write(path, b""), "w", "GTiff", width, height, count, **place | profile) as file:
        file.write(bands)
        file.descriptions = names or [None] * count


def bands_in(path):
    with rasterio.open(path) as file:
        return file.read()
