"""Tokenization, segmentation, classification and redaction of text, shared by the record stages."""
