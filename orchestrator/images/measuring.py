"""Before a chat with images can be tokenized, a target has to say what room each takes, which follows from its size."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace

import grpc

from draftwire.chat.image_marks import NO_IMAGES
from draftwire.errors import InvalidRequestError, UnavailableError, require, require_at_most
from draftwire.generation import Chat, Prompt
from draftwire.images import files
from draftwire.images.content import Image, MeasuredImage, images_in
from draftwire.images.spans import ImageLayout
from draftwire.info import TargetInfo
from draftwire.limits import MAX_IMAGES, MAX_REQUEST_PIXELS
from draftwire.rpc.channels import error_from_rpc
from draftwire.wire import target as wire
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import INFO_TIMEOUT, Replica

Size = tuple[int, int]  # width and height


async def with_measured_images(
    prompt: Prompt, model: ServedModel, targets: Sequence[Replica[TargetInfo]], hosts: Collection[str]
) -> Prompt:
    """`targets` are the model's, and `hosts` those from which an image may be fetched."""
    if not isinstance(prompt, Chat) or not (images := list(images_in(prompt.messages))):
        return prompt
    require(model.vocabulary.bundle.image_marker, NO_IMAGES)
    require_at_most(MAX_IMAGES, images, "the chat", "images")
    fetched = {}
    if urls := [image.url for image in images if image.url]:
        from orchestrator.images.fetching import fetch_images  # httpx is slow to import

        fetched = await fetch_images(urls, hosts)
    contents = [fetched.get(image.url, image.data) for image in images]
    sizes, digests = await asyncio.to_thread(_measure, contents)
    layouts = await _layouts(sizes, targets)
    measured = iter(
        MeasuredImage(data, digest=digest, layout=layout)
        for data, digest, layout in zip(contents, digests, layouts, strict=True)
    )
    messages = []
    for message in prompt.messages:
        if isinstance(message.get("content"), list):
            parts = [next(measured) if isinstance(part, Image) else part for part in message["content"]]
            message = {**message, "content": parts}
        messages.append(message)
    return replace(prompt, messages=messages)


def _measure(contents: Sequence[bytes]) -> tuple[list[Size], list[bytes]]:
    sizes, pixels = [], 0
    for number, data in enumerate(contents, 1):
        width, height = files.upright_size(data, f"image {number}")
        sizes.append((width, height))
        pixels += width * height
        require(pixels <= MAX_REQUEST_PIXELS, f"the images have more than {MAX_REQUEST_PIXELS} pixels together")
    return sizes, list(map(files.digest_of, contents))


async def _layouts(sizes: Sequence[Size], targets: Sequence[Replica[TargetInfo]]) -> list[ImageLayout]:
    """From the first replica that answers."""
    request, problem = wire.encode_sizes(sizes), "none is serving"
    for target in targets:
        try:
            return wire.decode_layouts(await target.stub.GetImageLayouts(request, timeout=INFO_TIMEOUT))
        except grpc.RpcError as failure:
            error = error_from_rpc(failure, target.address)
            if isinstance(error, InvalidRequestError):
                raise error from None
            problem = str(error)
    raise UnavailableError(f"no target could say what room the images take: {problem}")
