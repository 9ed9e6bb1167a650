// The viewer in a notebook, joined to Python by the kernel's messages.

import { Link } from "./link.js";
import { Viewer } from "./viewer.js";

const SILENT =
  "The kernel is not answering. The viewer goes on when the running cell ends. After a restart, run show() again.";

export default {
  render({ model, el }) {
    const view = String(Math.random());
    const send = (request) => {
      try {
        model.send({ ...request, view });
      } catch {
        link.onProblem(SILENT); // the kernel was restarted
      }
    };
    const link = new Link(send, SILENT);
    const receive = (message, [data] = []) => {
      if (message.view !== view) return;
      link.receive(message, data?.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength));
    };
    model.on("msg:custom", receive);
    new Viewer(el, link, { isPage: false }).start();
    return () => {
      model.off("msg:custom", receive);
      send({ gone: true });
    };
  },
};
