"""What lmms-eval's entry point finds. It must not import lmms-eval's models, which load it."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("tvai_mca", chat_class_path="tvai_mca.eval.lmms_model.TvaiModel")
