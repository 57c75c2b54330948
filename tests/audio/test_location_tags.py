import pytest

from streamguard.audio.metadata import sanitize_tags


@pytest.mark.parametrize(
    "key",
    [
        *("lat", "LON", "lng", "long", "Coordinates", "GPSPosition", "geo_lat", "com.apple.quicktime.location.ISO6709"),
        *("place", "CITY", "RECORDINGLAT"),
    ],
)
def test_location_key_is_dropped(key):
    assert sanitize_tags({key: "48.8"}) == {}


@pytest.mark.parametrize(
    "value",
    [
        "48.8584, 2.2945",
        "Recorded at -33.8568,151.2153.",
        "48.8584N 2.2945E",
        "33.8568° S, 151.2153° E",
        "at +48.8584+002.2945/",
        "48°51'30\"N 2°17'40\"E",
        "48.14N 2.3E",
        "N 48 51.504 E 002 17.670",
        "geo:48.85,2.29",
        "lat=48.85 lon=2.29",
    ],
)
def test_coordinates_are_dropped_under_any_key(value):
    assert sanitize_tags({"comment": value}) == {}


def test_position_is_dropped_only_with_coordinates():
    assert sanitize_tags({"position": "48.1 2.2", "track_position": "3"}) == {"track_position": "3"}


def test_similar_tags_are_preserved():
    tags = dict.fromkeys(("allocation", "translator", "long_description", "George", "coordinator", "latency"), "abc")
    tags |= {"date": "2024-05-01T10:00:00.000+02:00", "replaygain_track_peak": "0.988525", "comment": "1.2.3, 4.50"}
    assert sanitize_tags(tags) == tags


def test_image_in_tag_is_dropped():
    assert sanitize_tags({"COVERART": "/9j/4AAQ", "METADATA_BLOCK_PICTURE": "AAAAAw=="}) == {}
