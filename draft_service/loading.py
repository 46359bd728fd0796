"""From a --model to the drafter that serves it."""

from draft_service.cli import DraftOptions
from draft_service.drafter import Drafter
from draftwire.info import DraftInfo
from draftwire.reporting import Reporter


def load_drafter(options: DraftOptions, reporter: Reporter) -> Drafter:
    from draft_service.drafters.draft_model import ModelDrafting
    from draft_service.neural import NeuralDrafter
    from draftwire.engine.engine import Engine
    from draftwire.engine.hub import ModelFiles
    from draftwire.engine.loading import load_decoder

    files = ModelFiles(options.model, options.device.revision, reporter.progress)
    reporter.names_target("")
    model = load_decoder(files, options.device, options.capacity, drafter=True)
    engine = Engine(model.runner, options.capacity.max_num_seqs, options.device.max_num_batched_tokens)
    return NeuralDrafter(DraftInfo("draft_model", model.info), engine, ModelDrafting)
