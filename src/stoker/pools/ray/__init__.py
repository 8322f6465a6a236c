"""Workers on a Ray cluster. This package needs Ray, so it is imported only when used."""
