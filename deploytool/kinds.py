"""What a file is, by its first bytes, for messages about a file of the wrong kind."""

import re

PICKLE, TEXT = "a Python pickle", "a text file"
IMAGES = {
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x89PNG": "a PNG image",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"RIFF....WEBP": "a WebP image",
    rb"GIF8[79]a": "a GIF image",
    rb"BM....\0{4}": "a BMP image",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"P[1-6]\s+[#\d]": "a Netpbm image",
}
_OTHERS = {
    rb"....ftyp(hei|hev|m[is]f1)": "a HEIC image",
    rb"....ftypavi[fs]": "an AVIF image",
    rb"....ftypcrx": "a camera raw file",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb"v/1\x01": "an OpenEXR image",
    rb"8BPS": "a Photoshop document",
    rb".{128}DICM": "a DICOM file",
    rb"....ftypM4A|RIFF....WAVE|ID3[\x02-\x04]|fLaC": "a sound file",
    rb"....(ftypqt|moov|mdat|wide\0)": "a QuickTime video",
    rb"....ftyp": "an MP4 video",
    rb"RIFF....AVI ": "an AVI video",
    rb"\x1a\x45\xdf\xa3": "a Matroska or WebM video",
    rb"\0\0\x01[\xb3\xba]|G\x40.{186}G|FLV\x01|\x30\x26\xb2\x75|\0\0\0\x01[\x09\x40\x67]": "a video",
    rb"%PDF-": "a PDF document",
    rb"PK(\x03\x04|\x05\x06)": "a ZIP archive",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "a compressed archive",
    rb".{257}ustar": "a tar archive",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "a model in ONNX Runtime's own format",
    rb"[fp]trt": "a TensorRT engine",
    rb"\x80[\x02-\x05]": PICKLE,
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",
}
MARKUP = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page",
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<svg": "an SVG drawing",
    rb"(\xef\xbb\xbf)?\s*<\?xml": "an XML file",
}
TEXTS = MARKUP | {
    rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[]\["{\d])': "a JSON file",
    rb"[^\0-\x08\x0e-\x1f]+\Z|\xff\xfe.\0|\xfe\xff\0": TEXT,
}
TELLING_BYTES = 512


def kind_of(content: bytes) -> str | None:
    """With its article, as in "an MP4 video"."""
    start, kinds = content[:TELLING_BYTES], IMAGES | _OTHERS | TEXTS
    return next((kind for signature, kind in kinds.items() if re.match(signature, start, re.DOTALL)), None)
