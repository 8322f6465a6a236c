"""Workers on a Ray cluster. The trainer's modules import Ray, so they are themselves imported on use."""
