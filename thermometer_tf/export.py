"""Writes a model for TensorFlow, LiteRT or ONNX Runtime, with the encoding inside.

python -m thermometer_tf.export --model_dir=DIR --export_dir=DIR
"""

from thermometer_tf import cli
from thermometer_tf.settings.export import Export
from thermometer_tf.settings.storage import Trained


def main(arguments: cli.Arguments) -> None:
    trained, export = arguments.make(Trained), arguments.make(Export)

    from thermometer_tf.runs.loading import load
    from thermometer_tf.serving.export import export_model

    loaded = load(trained.model_dir, trained.checkpoint, trained.value_range)
    written = export_model(
        loaded.model,
        export.export_dir,
        format=export.format,
        version=export.export_version,
        epsilon=loaded.epsilon(export.epsilon) if export.certify else None,
        overwrite=export.overwrite,
    )
    what = f"step {loaded.checkpoint.step}" if loaded.checkpoint else trained.model_dir
    print(f"Exported {what} to {written}")


if __name__ == "__main__":
    cli.run(main, __doc__, Trained, Export, required=["model_dir", "export_dir"])
