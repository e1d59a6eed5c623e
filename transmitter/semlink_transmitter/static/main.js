import { $ } from "./dom.js";
import { initializeLinkView, openLinkView } from "./link.js";
import { initializeStationView, openStationView } from "./station.js";

function openCurrentView() {
  const currentView = location.hash === "#station" ? "station" : "link";
  for (const view of ["link", "station"]) {
    $(`${view}-view`).hidden = view !== currentView;
    document.querySelector(`nav a[href="#${view}"]`).ariaCurrent = view === currentView ? "page" : null;
  }
  return currentView === "link" ? openLinkView() : openStationView();
}

initializeLinkView();
initializeStationView();
$("access").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("secret", $("secret").value.replace(/[^!-~]/g, ""));
  $("access").hidden = true;
  openCurrentView();
};
window.onhashchange = openCurrentView;
openCurrentView();
