"""The LightningModule, its optimizer and checks, the callbacks of a run, and the builder that assembles them."""
