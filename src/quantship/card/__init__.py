"""What people read of a release: the model card, the plots and the report, all made from its manifest."""
