"""What a workspace keeps of a loaded model, beside its blobs."""


class Model:
    pass
