"""A local Gradio page for trying a model. Gradio receives images, never paths, so it cannot serve a user's file."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from clipmini.errors import ClipminiError, import_extra, require, require_range
from clipmini.inference import Encoder, classify_images
from clipmini.io.text import escape_text
from clipmini.reporting.demo_index import RESULT_COUNT, DemoIndex, SearchResult, index_directory, index_validation_split
from clipmini.reporting.page_images import make_thumbnail, overlay_saliency

PREVIEW_SIZE, MAX_NAME_LENGTH = 900, 20
# By default, Gradio drops an event while its previous one is pending.
CONCURRENT = {"trigger_mode": "multiple", "concurrency_limit": None, "show_progress": "hidden"}
# CSS hides the empty selection. Gradio would unmount an invisible column, and can lose updates while it mounts again.
CSS = """
#selection:has(:placeholder-shown) { display: none; }
.tiles .grid-container { grid-template-columns: repeat(auto-fill, minmax(max(130px, 23%), 1fr)); }
.tiles .grid-wrap { max-height: none; min-height: 0; }
.tiles .caption-label { white-space: normal; overflow-wrap: anywhere; max-width: 100%; }
#suggestions { flex-wrap: nowrap; overflow-x: auto; }
#suggestions button { flex: none; width: auto; min-width: 0; }
"""

type Updates = Iterator[dict[Any, Any]]  # each maps components to their new values


@dataclass
class TabState:
    """One user's state in one tab.

    Attributes:
        action_count: The number of actions so far. Only the latest may update the page.
        query: The embedding that found `items`.
    """

    action_count: int = 0
    query: Tensor | None = None
    items: list[str] = field(default_factory=list)
    selected_item: str = ""


def launch_demo(model: Encoder, images: Path | None, texts: list[str], source: str | None, port: int | None) -> Any:
    """Start the server and return its Gradio app. Without `images`, the gallery is the run's validation split."""
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    require_range("port", port, 1, 65535)
    gr = import_extra("gradio", "demo")
    model.encode_texts(["a"])  # loads any backbone before the first query
    index = index_directory(model, images, texts) if images else index_validation_split(model, source, texts)
    with gr.Blocks(title="clipmini", analytics_enabled=False, delete_cache=(3600, 3600)) as app:
        with gr.Tab("Text to photos"):
            add_search_tab(gr, index)
        with gr.Tab("Photo to text"):
            add_caption_tab(gr, index)
    try:
        app.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            ssr_mode=False,
            theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),  # no web fonts
            css=CSS,
            footer_links=[],
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        require(not port, f"--port {port} is in use. Choose another, or omit --port to take the first free one.")
        raise ClipminiError("The demo found no free port. Give one with --port.") from error
    return app


def apply_if_latest(gr: Any, state: TabState, updates: Updates) -> Iterator[Any]:
    """Forward `updates` until the user starts another action, so that a slow one cannot overwrite a later one."""
    state.action_count += 1
    action_number = state.action_count
    for update in updates:
        if state.action_count != action_number:
            break
        yield update
    yield gr.skip()  # Gradio sends the last value again when the generator ends


def add_search_tab(gr: Any, index: DemoIndex) -> None:
    model, images = index.images.model, index.images
    label = f"Search {len(images.items):,} photos"
    query_box = gr.Textbox(label=label, placeholder="Type a caption and press Enter", submit_btn="Search")
    with gr.Row(elem_id="suggestions"):
        suggestion_buttons = [gr.Button(escape_text(text), size="sm") for text in index.suggestions]
    note_box = gr.Textbox(index.description, label="Note", container=False, interactive=False, max_lines=6)
    gallery = _add_gallery(gr, "hits")
    with gr.Column(elem_id="selection"):
        path_box = gr.Textbox(label="Where it is", placeholder=" ", interactive=False, max_lines=4)
        similar_button = gr.Button("More like this")
        with gr.Row():
            preview, saliency = (_add_image(gr, label=title) for title in ("The photo", "Why it matched"))
    tab_state = gr.State(TabState())

    def search(state: TabState, get_query: Callable[[], tuple[Tensor, str]]) -> Updates:
        action_number = state.action_count
        yield {gallery: [], note_box: "Searching…", path_box: ""}
        try:
            query, note = get_query()
        except ClipminiError as error:
            yield {note_box: str(error)}
            return
        results, warning = index.search_images(query)
        if state.action_count == action_number:
            state.query, state.items = query, [result.item for result in results]
        notes = "\n".join(filter(None, [note, warning])) or "Click a photo to see why it matched."
        yield {gallery: _format_tiles(results), note_box: notes}

    def search_text(state: TabState, text: str) -> Iterator[Any]:
        def encode_query() -> tuple[Tensor, str]:
            require(text.strip(), "Type a caption to search for.")
            model.require_known_word(text)
            return model.encode_texts([text])[0], _describe_dropped_words(model, [text])

        yield from apply_if_latest(gr, state, search(state, encode_query))

    def search_similar(state: TabState) -> Iterator[Any]:
        item = state.selected_item
        query = images.embeddings[images.items.index(item)], f"Photos like {escape_text(item)}"
        yield from apply_if_latest(gr, state, search(state, lambda: query))

    def show_details(state: TabState, item: str, query: Tensor) -> Updates:
        state.selected_item = item
        yield {
            path_box: escape_text(item),
            preview: _try_load_image(lambda: make_thumbnail(index.read_image(item), PREVIEW_SIZE)),
            saliency: gr.Image(None, label="Why it matched: computing…"),
        }
        overlay = _try_load_image(lambda: overlay_saliency(model, index.read_image(item), query, PREVIEW_SIZE))
        yield {saliency: gr.Image(overlay, label="Why it matched")}

    def select_result(state: TabState, event: gr.SelectData) -> Iterator[Any]:
        assert state.query is not None
        yield from apply_if_latest(gr, state, show_details(state, state.items[event.index], state.query))

    outputs = [gallery, note_box, path_box]
    query_box.submit(search_text, [tab_state, query_box], outputs, **CONCURRENT)
    for button, text in zip(suggestion_buttons, index.suggestions, strict=True):
        filled = button.click(partial(str, text), None, query_box, **CONCURRENT)
        filled.then(search_text, [tab_state, query_box], outputs, **CONCURRENT)
    similar_button.click(search_similar, tab_state, outputs, **CONCURRENT)
    gallery.select(select_result, tab_state, [path_box, preview, saliency], **CONCURRENT)
    gallery.select(None, js="() => { setTimeout(() => document.getElementById('selection')?.scrollIntoView(), 500) }")


def add_caption_tab(gr: Any, index: DemoIndex) -> None:
    model = index.images.model
    with gr.Row():
        with gr.Column():
            # A file, so that clipmini decodes it: a browser cannot show HEIC, and Gradio fails on a damaged image.
            upload = gr.File(label="Drop in a photo", height=140)
            preview = _add_image(gr, show_label=False, elem_id="upload")
        with gr.Column():
            label_options = {"placeholder": "dog, cat, bicycle", "info": "Separate them with commas."}
            labels_box = gr.Textbox(", ".join(model.checkpoint.classes), label="Your own labels", **label_options)
            columns = {"headers": ["score", "text"], "column_widths": ["25%", "75%"], "datatype": "str"}
            table = gr.Dataframe(interactive=False, wrap=True, latex_delimiters=[], **columns)
            note_box = gr.Textbox(label="Remark", interactive=False, max_lines=6)
    gr.Markdown("### Similar photos")
    gallery, tab_state, query_state = _add_gallery(gr, "similar"), gr.State(TabState()), gr.State()

    def encode_upload(path: str) -> Updates:
        # Clearing the file keeps its drop zone open for the next photo.
        yield {upload: None, preview: None, gallery: [], table: [], query_state: None, note_box: "Reading the photo…"}
        try:
            image, [query] = make_thumbnail(Path(path).read_bytes(), PREVIEW_SIZE), model.encode_images([path])
        except (OSError, ClipminiError) as error:
            yield {note_box: f"Cannot read {escape_text(Path(path).name)}: {error}."}
            return
        yield {preview: image, gallery: _format_tiles(index.search_images(query)[0]), query_state: query}

    def handle_upload(state: TabState, path: str) -> Iterator[Any]:
        yield from apply_if_latest(gr, state, encode_upload(path))

    def describe_image(query: Tensor | None, labels_text: str) -> Any:
        try:
            return gr.skip() if query is None else rank_texts(index, query, labels_text)
        except ClipminiError as error:
            return [], str(error)

    outputs = [upload, preview, gallery, table, query_state, note_box]
    uploaded = upload.upload(handle_upload, [tab_state, upload], outputs, **CONCURRENT)
    for add_listener in (uploaded.then, labels_box.change):
        inputs = [query_state, labels_box]
        add_listener(describe_image, inputs, [table, note_box], trigger_mode="always_last", show_progress="minimal")


def rank_texts(index: DemoIndex, query: Tensor, labels_text: str) -> tuple[list[list[str]], str]:
    """Return table rows and a note for an image embedding: for the comma-separated labels, or else the captions."""
    model = index.images.model
    if labels := list(dict.fromkeys(filter(None, map(str.strip, re.split("[,\uff0c\u3001]", labels_text))))):
        [probabilities] = classify_images(model, query[None], labels).tolist()
        ranked = sorted(zip(probabilities, labels, strict=True), reverse=True)
        return [[f"{probability:.1%}", label] for probability, label in ranked], _describe_dropped_words(model, labels)
    if index.captions:
        return [[f"{score:.2f}", text] for text, score in index.captions.search_embedding(query, RESULT_COUNT)], ""
    return [], "Similar photos are below. To classify this one, type some labels."


def _format_tiles(results: list[SearchResult]) -> list[tuple[Image.Image, str]]:
    """Caption each thumbnail with its score and its file name, whose middle is dropped since the ends differ most."""
    names = [escape_text(Path(result.item).name) for result in results]
    half = MAX_NAME_LENGTH // 2
    names = [name if len(name) <= 2 * MAX_NAME_LENGTH else f"{name[:half]}…{name[-MAX_NAME_LENGTH:]}" for name in names]
    return [(result.thumbnail, f"{result.score:.2f}  {name}") for result, name in zip(results, names, strict=True)]


def _add_gallery(gr: Any, element_id: str) -> Any:
    layout = {"columns": 4, "object_fit": "contain", "height": "auto", "allow_preview": False, "elem_classes": "tiles"}
    return gr.Gallery(show_label=False, format="jpeg", interactive=False, buttons=[], elem_id=element_id, **layout)


def _describe_dropped_words(model: Encoder, texts: list[str]) -> str:
    return "\n".join(filter(None, [model.describe_unknown_words(" ".join(texts)), model.describe_truncation(texts)]))


def _try_load_image(load: Callable[[], Image.Image]) -> Image.Image | None:
    """Return None if the file has moved or changed since it was indexed."""
    try:
        return load()
    except OSError, ClipminiError:
        return None


def _add_image(gr: Any, **options: Any) -> Any:
    return gr.Image(format="jpeg", interactive=False, buttons=["fullscreen"], **options)
