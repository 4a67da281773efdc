"""Read a file as a folder's parts are read: first decide each column, then convert a batch at a time."""


def batches(file, names, as_labels=(), rows=250_000, start=0):
    decisions = {name: found.decision() for name, found in file.evidence(names, as_labels).items()}
    return file.converted(decisions, rows, start)
