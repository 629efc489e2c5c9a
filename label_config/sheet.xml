  <Style>
    /* The reference image is always larger than a tile. More than 8 tiles take three rows. */
    .bfal:has(.bfal-sheet) { --bfal-side: 34%; }
    .bfal:has(.bfal-sheet):has([name="9"]) { --bfal-side: 23%; }
    .bfal-marks:not(:has(.bfal-sheet)), .bfal:has(.bfal-sheet) .bfal-side:first-child { display: none; }
    .bfal-marks { position: relative; grid-area: 2 / 2; }
    .bfal:has(.bfal-sheet) .bfal-side { padding: 8px; }
    .bfal:has(.bfal-sheet) .bfal-class { grid-template: minmax(0, 4fr) / minmax(0, 1fr); grid-auto-rows: minmax(0, 1fr); }
    .bfal:has(.bfal-sheet) .bfal-examples { grid-template: minmax(0, 1fr) / repeat(3, minmax(0, 1fr)); }
    .bfal:has(.bfal-sheet) .bfal-answers { grid-area: 3 / 2; }
    .bfal:has(.bfal-sheet) label:has([name=Yes], [name=No]) .ant-radio + span { font-size: 0; }
    .bfal:has(.bfal-sheet) label:has([name=Yes], [name=No]) .ant-radio + span span { visibility: hidden; }
    .bfal-answers .lsf-hint { visibility: visible; }

    /* The marked tiles are the answer. "None match" is offered only while no tile is marked. */
    .bfal:has(.bfal-invert) { --bfal-question: "Click each image that is the same category as the large one, then press Submit."; --bfal-mark: "✓"; }
    .bfal:has(.bfal-invert) .bfal-tile::after { display: flex; align-items: end; padding: 0 8px; color: #fff; font: 700 40px/1.1 sans-serif; text-shadow: 0 0 4px #1d4ed8, 0 0 8px #1d4ed8, 0 0 12px #1d4ed8; }
    .bfal:has(.bfal-invert) .bfal-answers { justify-content: end; }
    .bfal:has(.bfal-invert) .lsf-choice:has([name=Yes]) { display: none; }
    .bfal:has(.bfal-invert) label:has([name=No]) .ant-radio + span::before { content: "None match"; font-size: 20px; }
    .bfal:has(.bfal-invert):has(.bfal-marks :checked:not([name$="?"])) .lsf-choice:has([name=No]) { display: none; }
    .bfal:has(.bfal-invert):has([name^=Not]:checked) .bfal-marks { opacity: 0.4; }
    .bfal .lsf-choice:has(.bfal-invert) { position: absolute; top: calc(100% + 16px); left: 0; }
    .bfal-invert { font-size: 16px; }
    .lsf-editor:has(.bfal):has(.bfal-invert):not(:has([name^=Not]:checked)) button[name=submit]::after { content: "“None match”"; padding-right: 8px; }
    .lsf-editor:has(.bfal):has(.bfal-invert):not(:has([name^=Not]:checked)):has(.bfal-marks :checked) button[name=submit]::after { content: none; }

    /* A failed attention check is reported before a click on Submit, and when the answer is reopened. */
    .bfal:not(:has([name=invert]:checked)):has(.ant-checkbox-wrapper-checked .bfal-tile.bfal-expect-no):not(:has(.ant-checkbox-wrapper-checked .bfal-doubt.bfal-expect-no)),
    .bfal:has([name=invert]:checked):has(label:not(.ant-checkbox-wrapper-checked) .bfal-tile.bfal-expect-no):not(:has(.ant-checkbox-wrapper-checked .bfal-doubt.bfal-expect-no)) { --bfal-failure: "a marked image is known to be of another category"; }
    .bfal:has([name=invert]:checked):has(.ant-checkbox-wrapper-checked .bfal-tile.bfal-expect-yes):not(:has(.ant-checkbox-wrapper-checked .bfal-doubt.bfal-expect-yes)),
    .bfal:not(:has([name=invert]:checked)):has(label:not(.ant-checkbox-wrapper-checked) .bfal-tile.bfal-expect-yes):not(:has(.ant-checkbox-wrapper-checked .bfal-doubt.bfal-expect-yes)) { --bfal-failure: "an image that is known to match is not marked"; }
    .bfal:has([name^=Not]:checked) { --bfal-failure: initial !important; }
    .lsf-editor:has([data-testid=bottombar-update-button]) .bfal-marks::after,
    .lsf-editor:has(button[name=submit]:hover):has(.bfal :checked) .bfal-marks::after { content: "This sheet fails an attention check and does not count: " var(--bfal-failure) "."; position: absolute; right: 0; bottom: 0; padding: 8px 16px; border-radius: 8px; background: #ffc53d; color: #222; font-size: 17px; pointer-events: none; }
    .bfal:has(.bfal-invert) { --bfal-hint: "+ enlarges, ? means not sure, Back reopens your last answer. A sheet that fails a hidden attention check does not count."; }

    /* Stored sheets of version 1 have no Invert option. There, Yes or No says what the marks mean. */
    .bfal:has(.bfal-sheet):not(:has(.bfal-invert)) { --bfal-question: "Click the images that match the large one, then choose an answer below."; }
    .bfal:has(.bfal-sheet):not(:has(.bfal-invert)) label:has([name=Yes]) .ant-radio + span::before { content: "Only the marked match"; font-size: 20px; }
    .bfal:has(.bfal-sheet):not(:has(.bfal-invert)) label:has([name=No]) .ant-radio + span::before { content: "All but the marked match"; font-size: 20px; }
  </Style>
  <View className="bfal-marks">
    <Choices name="marked" toName="sample" choice="multiple" value="$examples[4]" apiUrl="unused"/>
  </View>
