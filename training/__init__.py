"""Trains and scores `sandbox`, the miniature model. It is not part of the installed package.

`world`, `wording`, `examples` and `render` generate the data. `train` runs the stages in `autoencoder` and
`flow`. `exam` asks the held-out questions, `scorer` marks the pixels, and `score` runs both against a
service.
"""
