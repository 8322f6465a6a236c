"""One walk of the dataset: to send it, exclude from it, see changes and find generators."""
