"""From a run configuration to a trained model: config → job → batches → pure step → metrics → writers."""
