"""Cupola and `torch.compile`. Importing these modules imports Dynamo, which takes seconds."""
