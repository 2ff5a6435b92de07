"""The files that MindSpeed's LayerZero writes."""
