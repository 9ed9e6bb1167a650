// The viewer as a page of its own, joined to Python by a WebSocket.

import { Link } from "./link.js";
import { Viewer } from "./viewer.js";

const RETRY_MS = 1500;
const LOST =
  "The server is not answering. If qem-dask view has stopped, start it again and open the address that it prints.";

let socket;
const socketLink = new Link((request) => {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(request));
}, LOST);

// The tab's choices outlive a reload. A later server on this port has another token, and starts afresh.
const savedChoices = JSON.parse(sessionStorage.getItem(location.search));
const pageViewer = new Viewer(document.body, socketLink, { isPage: true, savedChoices });
addEventListener("pagehide", () => sessionStorage.setItem(location.search, JSON.stringify(pageViewer.choices)));

function connect() {
  socket = new WebSocket(new URL(`socket${location.search}`, location.href).href.replace(/^http/, "ws"));
  socket.binaryType = "arraybuffer";
  socket.onopen = () => pageViewer.start();
  socket.onmessage = ({ data }) => {
    const length = new DataView(data).getUint32(0, true);
    const message = JSON.parse(new TextDecoder().decode(new Uint8Array(data, 4, length)));
    socketLink.receive(message, data.slice(4 + length));
  };
  socket.onclose = () => {
    socketLink.drop();
    setTimeout(connect, RETRY_MS); // a tunnel may come back
  };
}

connect();
