"""Files of train_gifs.py: data sets of shapes, trained models, previews and the report."""
