"""The draftwire-target command."""

from draftwire.process.flags import new_app, with_groups
from target_service.options import TargetOptions

app = new_app("Draftwire's target service, which verifies proposals with the large model.")


@app.command()
@with_groups
def serve(options: TargetOptions) -> None:
    """Serve a target model over gRPC."""
    from draftwire.process.program import run_server
    from draftwire.process.ranks import is_follower
    from target_service.server import serve_target

    if is_follower(options.device):
        from draftwire.engine.runners.parallel.follower import follow

        follow(options.model, options.device, options.capacity, drafter=False)
    run_server("target", options.server, lambda reporter: serve_target(options, reporter))


@app.command("compile")
@with_groups
def compile_for_neuron(options: TargetOptions) -> None:
    """Compile for AWS Neuron what serve would with the same flags, and print the folder."""
    from draftwire.engine.runners.neuron.compilation import compile_command

    nodes, head = options.verify.max_speculative_tokens, options.verify.fused_draft_model
    compile_command(options.model, options.device, options.capacity, nodes, fused_draft_model=head)


def main() -> None:
    app(prog_name="draftwire-target")
