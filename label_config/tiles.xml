  <Style>
    /* Lineups and sheets: one image on the left, and the options of a Choices tag as a grid of tiles. */
    .bfal:has(.bfal-tile) { display: grid; grid-template: auto minmax(0, 1fr) auto auto / var(--bfal-side) minmax(0, 1fr); gap: 6px 12px; --bfal-hint: "Point at + to enlarge an image, or click ? if you are not sure about it. Back reopens your last answer."; }
    .bfal:has(.bfal-tile) :is(.bfal-question, .bfal-failed, .bfal-footer) { grid-column: 1 / -1; }
    .bfal:has(.bfal-tile) .bfal-question :has(+ .bfal-notice) { font-size: 0; visibility: hidden; }
    .bfal:has(.bfal-tile) .bfal-question :has(+ .bfal-notice)::before { content: var(--bfal-question); font-size: 24px; visibility: visible; }
    .bfal:has(.bfal-tile) .bfal-pair { grid-area: 2 / 1 / 4 / 2; grid-template-columns: minmax(0, 1fr) !important; }
    .bfal .lsf-choices:has(.bfal-tile) { display: grid; grid-auto-columns: minmax(0, 1fr); grid-auto-rows: minmax(0, 1fr); gap: 6px; width: 100%; height: 100%; margin: 0; }
    .bfal .lsf-choice:has(.bfal-tile, .bfal-doubt) { display: contents; }
    .bfal .lsf-choice__item:has(.bfal-tile, .bfal-doubt) { position: relative; margin: 0; padding: 0; }
    .bfal .lsf-choice__item:has(.bfal-doubt) { width: 30px; height: 30px; margin: 5px; place-self: start end; }
    .bfal .lsf-choice label:has(.bfal-tile, .bfal-doubt) { position: absolute; inset: 0; display: block; min-width: 0; margin: 0; padding: 0; border: 0; }
    .bfal label:has(.bfal-tile, .bfal-doubt) :is(span:has(input), .lsf-hint) { display: none; }
    .bfal-tile, .bfal-doubt { position: absolute; inset: 0; border-radius: 8px; background: #8888881c center / contain no-repeat; }
    .bfal-tile::after { position: absolute; inset: 0; border: 6px solid transparent; border-radius: 8px; content: ""; pointer-events: none; }
    .bfal-tile:hover::after { border-color: #4c5fa966; }
    .bfal:not(:has([name=invert]:checked)) label:has(:checked) .bfal-tile::after,
    .bfal:has([name=invert]:checked) label:not(:has(:checked)) .bfal-tile::after { border-color: #1d4ed8; box-shadow: inset 0 0 0 3px #fff; content: var(--bfal-mark, ""); }
    .bfal-tile kbd, .bfal-tile button, .bfal-doubt { border: 0; border-radius: 8px; background: #000a; color: #fff; font: 600 17px/30px sans-serif; text-align: center; }
    .bfal-tile kbd { position: absolute; top: 5px; left: 5px; width: 30px; padding: 0; }
    .bfal-tile cite:not(:empty) { position: absolute; bottom: 5px; left: 5px; max-width: calc(100% - 46px); padding: 0 8px; overflow: hidden; border-radius: 8px; background: #000a; color: #fff; font: 15px/30px sans-serif; text-overflow: ellipsis; white-space: nowrap; }
    .bfal label:has(:checked) .bfal-doubt { background: #ffc53d; color: #222; box-shadow: 0 0 0 4px #ffc53d; }

    /* Hovering or focusing the plus button enlarges the image. */
    .bfal-tile button { position: absolute; right: 5px; bottom: 5px; width: 30px; padding: 0; cursor: zoom-in; }
    .bfal-tile button::before { content: "+"; }
    .bfal-tile .bfal-enlarged { position: fixed; top: 12vh; right: 2vw; z-index: 999; display: none; width: 60vw; height: 78vh; background: #111e center / contain no-repeat; pointer-events: none; }
    .bfal-tile button:is(:hover, :focus-visible) + .bfal-enlarged { display: block; }
  </Style>
