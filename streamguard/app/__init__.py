"""The local web page of `streamguard app`. It calls the library, and decides nothing about protection itself."""
