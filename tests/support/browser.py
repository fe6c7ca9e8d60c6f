"""Headless Chromium that can reach this machine's loopback address, and nothing else."""

import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

FLAGS = (
    "--headless",
    "--no-sandbox",  # which cannot start as root
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1500,1000",
)


@contextmanager
def chromium():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and ChromeDriver (Debian: apt install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    for flag in FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
