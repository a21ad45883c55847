"""Inference with a trained model. This package does not import Lightning."""

from clipmini.inference.classify import classify_images
from clipmini.inference.encoder import Encoder
from clipmini.inference.search import Gallery, Match, caption_gallery, image_gallery

__all__ = ["Encoder", "Gallery", "Match", "caption_gallery", "classify_images", "image_gallery"]
