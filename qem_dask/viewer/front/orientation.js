// The controls for the detector's rotation and mirroring. An orientation is {rotation, mirrored}.

import { button, html, numberField, press } from "./dom.js";

export class OrientationControls {
  #chosen = null; // by the user
  #used = null; // for the image that is shown

  // `choose` gets an orientation, or null to leave it to the scan.
  constructor(choose) {
    const fix = (changes) => choose({ rotation: 0, mirrored: false, ...this.#current, ...changes });
    const flip = () => fix({ mirrored: !this.#current?.mirrored });
    const switchAuto = () => (this.#chosen ? choose(null) : fix({}));
    this.rotation = numberField("Rotation in degrees", "rotation °", (rotation) => fix({ rotation }));
    this.mirrored = button("The detector is mirrored", flip, { text: "Mirrored" });
    this.auto = button("As the scan records them, or else as fitted", switchAuto, { text: "Auto" });
    this.element = html("div", { class: "qem-group", hidden: "" }, this.rotation.element, this.mirrored, this.auto);
  }

  get #current() {
    return this.#chosen ?? this.#used;
  }

  showChosen(orientation) {
    this.#chosen = orientation;
    this.#draw();
  }

  showUsed([rotation, mirrored]) {
    this.#used = { rotation, mirrored };
    this.#draw();
  }

  #draw() {
    this.rotation.show(this.#current ? Number(this.#current.rotation.toFixed(1)) : "");
    press(this.mirrored, Boolean(this.#current?.mirrored));
    press(this.auto, !this.#chosen);
  }
}
