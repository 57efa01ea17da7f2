"""Drop-ins for aiter, FlashInfer and flash-attn. Import the module named after the library it replaces."""
