"""Workers on a Ray cluster. These modules import Ray, so they are themselves imported on use."""
