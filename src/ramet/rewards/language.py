"""The language worker's side: langdetect, seeded, so that a text always gets the same verdict."""

from pathlib import Path

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY

_FACTORY = DetectorFactory()
_FACTORY.seed = 0
# In a fixed order, which the library's own loader leaves to the file system.
_FACTORY.load_json_profile(
    [file.read_text("utf-8") for file in sorted(Path(PROFILES_DIRECTORY).iterdir())]
)


def detect(text: str) -> str | None:
    """An ISO 639-1 code, or `None` for a text with no letters to go by."""
    detector = _FACTORY.create()
    detector.append(text)
    try:
        return detector.detect().partition("-")[0]
    except LangDetectException:
        return None
