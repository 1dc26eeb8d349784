"""Videos, and folders of their frames."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from clips import car_park, drifting, facts, film, watch
from helpers import bars, cyca, distance, files, load, psnr, records, report, save, snapshot, write
from hypothesis import given
from hypothesis import strategies as st

from cyca.translation import videos
from cyca.translation.steadying import Steadied, held


def translate(*more, src="src", out="out", **options):
    return cyca("translate", "--src", src, "--ckpt", "g.pth", "--out", out, *more, **options)


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(videos, "FRAMES_PER_PART", (2, 2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phone.MP4", {"rotation": -90, "sound": "aac", "times": [0, 33, 70, 150, 190]}),
        ("full.mp4", {"color_range": 2, "colorspace": 1}),
        ("late.mkv", {"times": [500, 540, 600, 610, 700], "sound": "flac", "color_range": 1, "colorspace": 6}),
        ("deep.mkv", {"pixels": "yuv422p10le"}),
        ("web.webm", {"codec": "libvpx-vp9", "sound": "libopus"}),
        ("old.avi", {"codec": "mpeg4", "sound": "pcm_s16le"}),
        ("camera.mts", {"sound": "ac3"}),
        ("edit.mov", {"codec": "prores_ks", "pixels": "yuv422p10le", "rotation": 180}),
        ("dvd.mpg", {"codec": "mpeg2video", "sound": "mp2"}),
        ("take 10:30.wmv", {"codec": "wmv2"}),
        ("bare.h264", {}),
    ],
)
def test_a_video_keeps_all_but_its_pictures(pass_through, short_parts, name, options):
    given, before = film(f"src/{name}", drifting(), **options), snapshot("src")
    assert records(translate("--json"))[0]["frames"] == 5
    assert facts(f"out/{name}") == facts(given) and snapshot("src") == before
    made, wanted = np.array(watch(f"out/{name}")), np.array(watch(given))
    assert psnr(made, wanted) > 37 and abs(made.mean() - wanted.mean()) < 0.6
    assert not list(Path("out/.cyca").glob("video-*"))


@pytest.mark.parametrize("rotation", [0, 90, -90])
def test_a_frame_is_translated_upright_as_an_image_is(network, rotation):
    frame = np.dstack([car_park(1)[0], np.tile(np.arange(48, dtype=np.uint8), (32, 1))])
    film("a.mkv", [frame], "ffv1", "bgra", rotation=rotation)
    save("a.png", np.ascontiguousarray(np.rot90(frame, rotation // 90)))
    translate(src="a.mkv", out="b.mkv"), translate(src="a.png", out="b.png")
    assert distance(np.rot90(watch("b.mkv", "rgba")[0], rotation // 90), load("b.png")) <= 1


def test_odd_sides_grey_and_other_containers(pass_through):
    film("src/odd.avi", drifting(3, 31, 45), "mjpeg", "yuvj420p"), film("src/grey.mkv", drifting(), "ffv1", "gray")
    film("src/raw.y4m", drifting(), "rawvideo"), film("src/screen.mov", drifting(), "qtrle", "rgb24")
    save("src/still.png"), film("src/full.avi", drifting(), color_range=2)
    assert report("info", "src")["formats"]["ffv1"] == 1
    assert "6 files written" in translate().stderr
    for name, made in zip(files("src"), files("out"), strict=True):
        if made != "still.png":
            assert psnr(np.array(watch(f"out/{made}")), np.array(watch(f"src/{name}"))) > 36, made
    assert "raw.mkv" in files("out") and "Nothing to do" in translate().stderr


def test_an_interrupted_video_goes_on_from_its_last_whole_part(pass_through, short_parts, monkeypatch):
    given, calls, real = film("src/a.mp4", drifting(9), sound="aac"), [], Steadied.__call__

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Steadied, "__call__", counted)
    translate(status=130)
    assert files("out") == []
    translate()
    assert len(calls) == 6 + 5 and facts("out/a.mp4") == facts(given)
    assert psnr(np.array(watch("out/a.mp4")), np.array(watch(given))) > 37


def flicker(frames):
    """Of the upper rows, where nothing moves."""
    return np.abs(np.diff(np.array(frames)[:, :8].astype(int), axis=0)).mean()


def test_frames_in_sequence_flicker_less_and_a_cut_starts_afresh(network):
    frames = [*car_park(12, noise=0.3), *car_park(1, seed=1)]
    for index, frame in enumerate(frames):
        save(f"src/a/{index}.png", frame)
    save("src/b/0.png", frames[-1] // 2 * 2), film("a.mkv", frames, "ffv1", "bgr0")
    translate(out="single"), translate("--sequence"), translate(src="a.mkv", out="b.mkv")
    single, steady = ([load(f"{out}/a/{index}.png") for index in range(13)] for out in ("single", "out"))
    assert flicker(steady[:12]) < flicker(single[:12]) / 2
    assert distance(steady[12], single[12]) <= 1 and distance(load("out/b/0.png"), load("single/b/0.png")) <= 1
    assert distance(np.concatenate(watch("b.mkv")), np.concatenate(steady)) <= 1


@given(st.sampled_from([(torch.uint8, 255), (torch.uint16, 65535)]), st.integers(0, 9), st.integers(0, 99))
def test_a_held_value_moves_no_further_than_it_must(kind, slack, seed):
    (dtype, top), random = kind, np.random.default_rng(seed)
    last, new = random.integers(-15, 15, (2, 64)) % (top + 1)
    found = held(*(torch.from_numpy(one).to(dtype) for one in (last, new)), slack)
    assert found.tolist() == last.clip(new - slack, new + slack).tolist()


def test_what_cannot_be_translated_is_named(network, monkeypatch):
    whole = Path(film("good.mp4", drifting(), sound="aac")).read_bytes()
    write("src/cut.mp4", whole[: len(whole) // 2]), write("src/list.mkv", "ffconcat version 1.0\nfile ../good.mp4\n")
    with av.open("src/song.mkv", "w") as file, av.open("good.mp4") as good:
        voice = file.add_stream_from_template(good.streams.audio[0])
        for packet in filter(lambda packet: packet.size, good.demux(audio=0)):
            packet.stream = voice
            file.mux(packet)
    errors = {Path(one["src"]).name: one["error"] for one in records(translate("--json", status=1))}
    assert "damaged" in errors["cut.mp4"] and "damaged" in errors["list.mkv"] and "no pictures" in errors["song.mkv"]
    assert "sound (aac)" in translate(src="good.mp4", out="a.webm", status=1).stderr and not Path("a.webm").exists()
    for src, out in ("good.mp4", "a.png"), ("good.mp4", "-"), (save("a.png"), "a.mp4"):
        assert "video" in translate(src=src, out=out, status=2).stderr
    assert "--include" in translate("--sequence", "--shard", "0/2", status=2).stderr
    monkeypatch.setitem(sys.modules, "av", None)
    assert "cyca[video]" in translate(src="good.mp4", out="a.mp4", status=1).stderr


def test_videos_serve_as_the_target():
    frames = [load(path) for path in sorted(Path(bars("frames", 6, shifted=True)).rglob("*.png"))]
    film("tgt/day.mkv", frames, "ffv1", "bgr0"), save("tgt/one.png", frames[0] // 2)
    command = "adapt", "--src", bars("src", 6), "--steps", 4, "--config", write("c.toml", "augmentations = []")
    summary = report(*command, "--tgt", "tgt", "--out", "a.safetensors")
    asked = [load(line.removesuffix(",")) for line in Path(summary["to_label"]).read_text().splitlines()[1:]]
    assert (
        summary["target_images"] == 13
        and sum(any(np.array_equal(one, other) for other in asked) for one in frames) == 12
    )
    film("long.mp4", drifting(40), times=list(range(0, 4000, 100)))
    assert (
        report("train", "translator", "--src", "src", "--tgt", "long.mp4", "--out", "g", "--dry-run")["target_images"]
        > 30
    )
    write("tgt/bad.mp4", "")
    assert (
        "tgt/bad.mp4: the video is damaged" in cyca(*command, "--tgt", "tgt", "--out", "b.safetensors", status=1).stderr
    )
