"""The build writes the module itself."""

VERSION: str
TORCH: str
