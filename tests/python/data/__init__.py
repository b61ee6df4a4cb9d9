"""Tests of datasets. A folder named ``datasets`` would hide Hugging Face's package."""
