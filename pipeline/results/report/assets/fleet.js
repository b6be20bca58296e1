// The page is static, so only the reader's clock can tell that the nightly run has stopped updating it.
"use strict";

const STALE_CHECK_INTERVAL_MS = 60_000;

function updateStaleAlert() {
  const staleAlert = document.getElementById("stale");
  staleAlert.hidden = Date.now() <= Date.parse(staleAlert.dataset.staleAt);
}

updateStaleAlert();
setInterval(updateStaleAlert, STALE_CHECK_INTERVAL_MS);
