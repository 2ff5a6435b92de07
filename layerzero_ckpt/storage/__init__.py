"""Bytes on disks and object stores: archives, checksums, safe pickles, the manifest and the commit."""
