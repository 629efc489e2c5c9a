<View className="bfal">
  <Style>
    /* Panels and tools for regions have no use here. */
    .lsf-sidepanels:has(.bfal) { padding: 0 !important; }
    .lsf-sidepanels:has(.bfal) .lsf-sidepanels__wrapper, .bfal .lsf-toolbar, .bfal .anticon-loading { display: none; }

    /* The images take the height that the text leaves, so nothing scrolls. */
    .bfal { display: flex; flex-direction: column; gap: 12px; height: max(420px, 100vh - 138px); max-width: 1700px; margin: 0 auto; }
    .lsf-editor:has(.lsf-topbar) .bfal { height: max(378px, 100vh - 180px); }
    .bfal-question { display: flex; flex-wrap: wrap; align-items: baseline; gap: 2px 20px; }
    .bfal-pair { flex: 1; min-height: 0; display: grid; grid-template: minmax(0, 1fr) / minmax(0, 4fr) minmax(0, 5fr); gap: 16px; }
    .bfal-side { display: grid; grid-template: auto minmax(0, 1fr) / minmax(0, 1fr); gap: 8px; padding: 10px 14px 14px; border-radius: 12px; background: #8888881c; }
    .bfal-class { display: grid; grid-template: minmax(0, 1fr) / minmax(0, 3fr) minmax(0, 1fr); gap: 10px; }
    .bfal-examples { display: grid; grid-template: repeat(3, minmax(0, 1fr)) / minmax(0, 1fr); gap: 8px; }
    .bfal-class:not(:has(.bfal-examples .lsf-object)) { grid-template-columns: minmax(0, 1fr); }
    .bfal-examples:not(:has(.lsf-object)) { display: none; }
    .bfal-pair:not(:has(.bfal-examples .lsf-object)) { grid-template-columns: repeat(2, minmax(0, 1fr)); }
    .bfal .lsf-object { height: 100%; }

    /* A check of two classes has a notice, and a colour that is hard to miss. */
    .bfal-notice :not(:empty) { padding: 3px 12px; border-radius: 99px; background: #ffc53d; color: #222; }
    .bfal-notice:has(:empty) { display: none; }
    .bfal:has(.bfal-notice :not(:empty)) .bfal-side { background: #ffc53d33; }

    .bfal-answers { display: flex; justify-content: center; }
    .bfal-answers .lsf-choices { margin: 0; }
    .bfal-answers label { display: flex; justify-content: center; min-width: 180px; padding: 9px 20px; border: 1px solid #8888; border-radius: 10px; font-size: 20px; }
    .bfal-answers label:hover { background: #8888881c; }
    .bfal-answers label:has(:checked) { border-color: #4c5fa9; background: #4c5fa933; }
    .bfal-answers .lsf-hint { position: static; margin-left: 10px; font-size: 15px; vertical-align: baseline; opacity: 0.65; }

    /* A pair with an image that did not load offers no answer. */
    .bfal-failed, .bfal:has(.bfal-large [class^="error--"]) .bfal-answers, .lsf-editor:has(.bfal-large [class^="error--"]) button[name="submit"] { display: none; }
    .bfal:has(.bfal-large [class^="error--"]) .bfal-failed { display: block; padding: 12px; border-radius: 10px; background: #ffc53d33; text-align: center; }
  </Style>
  <View className="bfal-question">
    <Header value="Are these the same category?" size="3" style="margin: 0"/>
    <View className="bfal-notice"><Header value="$notice" size="5" style="margin: 0; font-size: 16px"/></View>
    <Header value="$instruction" size="5" style="margin: 0; font-size: 17px; font-weight: 400"/>
  </View>
  <View className="bfal-naming">
    <Style>
      .bfal-naming { display: grid; grid-template-columns: auto 1fr 1fr; gap: 16px; align-items: center; }
      .bfal-naming .lsf-taxonomy, .bfal-naming .ant-form-item { margin: 0; }
    </Style>
    <Header value="Optional: the class of the left image" size="5" style="margin: 0; font-size: 16px"/>
    <Taxonomy name="picked_class" toName="query" value="$classes" maxUsages="1" minWidth="100%" placeholder="Pick a class"/>
    <TextArea name="typed_class" toName="query" rows="1" maxSubmissions="1" editable="true" placeholder="Or type a new name"/>
  </View>
  <View className="bfal-pair">
    <View className="bfal-side">
      <Header value="$query_caption" size="5" style="margin: 0; font-size: 16px"/>
      <View className="bfal-large"><Image name="query" value="$query" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/></View>
    </View>
    <View className="bfal-side">
      <Header value="$sample_caption" size="5" style="margin: 0; font-size: 16px"/>
      <View className="bfal-class">
        <View className="bfal-large"><Image name="sample" value="$sample" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/></View>
        <View className="bfal-examples">
          <Image name="example_1" value="$examples[0]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
          <Image name="example_2" value="$examples[1]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
          <Image name="example_3" value="$examples[2]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
        </View>
      </View>
    </View>
  </View>
  <View className="bfal-answers">
    <Choices name="same" value="$examples[3]" apiUrl="unused" toName="query" choice="single-radio" showInline="true">
      <Choice value="Yes" alias="yes" hotkey="y"/>
      <Choice value="No" alias="no" hotkey="n"/>
      <Choice value="Not sure" alias="unsure" hotkey="u"/>
    </Choices>
  </View>
  <View className="bfal-failed">
    <Header value="An image did not load, so do not answer. Reload the page, or press Skip." size="5" style="margin: 0; font-size: 17px"/>
  </View>
  <Style>
    /* A page of tiles: one image on the left, and the options of a Choices tag as a grid. */
    .bfal:has(.bfal-tile) { display: grid; grid-template: auto auto minmax(0, 1fr) auto / var(--bfal-side) minmax(0, 1fr); gap: 6px 12px; }
    .bfal:has(.bfal-tile) :is(.bfal-question, .bfal-naming, .bfal-failed) { grid-column: 1 / -1; }
    .bfal:has(.bfal-tile) .bfal-question :has(+ .bfal-notice) { font-size: 0; visibility: hidden; }
    .bfal:has(.bfal-tile) .bfal-question :has(+ .bfal-notice)::before { content: var(--bfal-question); font-size: 24px; visibility: visible; }
    .bfal:has(.bfal-tile) .bfal-pair { grid-area: 3 / 1 / 5 / 2; grid-template-columns: minmax(0, 1fr) !important; }
    .bfal .lsf-choices:has(.bfal-tile) { display: grid; grid-auto-columns: minmax(0, 1fr); grid-auto-rows: minmax(0, 1fr); gap: 6px; width: 100%; height: 100%; margin: 0; }
    .bfal .lsf-choice:has(.bfal-tile, .bfal-doubt) { display: contents; }
    .bfal .lsf-choice__item:has(.bfal-tile, .bfal-doubt) { position: relative; margin: 0; padding: 0; }
    .bfal .lsf-choice__item:has(.bfal-doubt) { width: 30px; height: 30px; margin: 5px; place-self: start end; }
    .bfal .lsf-choice label:has(.bfal-tile, .bfal-doubt) { position: absolute; inset: 0; display: block; min-width: 0; margin: 0; padding: 0; border: 0; }
    .bfal label:has(.bfal-tile, .bfal-doubt) :is(span:has(input), .lsf-hint) { display: none; }
    .bfal-tile, .bfal-doubt { position: absolute; inset: 0; border-radius: 8px; background: #8888881c center / contain no-repeat; }
    .bfal-tile::after { position: absolute; inset: 0; border: 6px solid transparent; border-radius: 8px; content: ""; pointer-events: none; }
    .bfal-tile:hover::after { border-color: #4c5fa966; }
    .bfal label:has(:checked) .bfal-tile::after { border-color: #1d4ed8; box-shadow: inset 0 0 0 3px #fff; }
    .bfal-tile kbd, .bfal-tile button, .bfal-doubt { border: 0; border-radius: 8px; background: #000a; color: #fff; font: 600 17px/30px sans-serif; text-align: center; }
    .bfal-tile kbd { position: absolute; top: 5px; left: 5px; width: 30px; padding: 0; }
    .bfal-tile cite:not(:empty) { position: absolute; bottom: 5px; left: 5px; max-width: calc(100% - 46px); padding: 0 8px; overflow: hidden; border-radius: 8px; background: #000a; color: #fff; font: 15px/30px sans-serif; text-overflow: ellipsis; white-space: nowrap; }
    .bfal label:has(:checked) .bfal-doubt { background: #ffc53d; color: #222; box-shadow: 0 0 0 4px #ffc53d; }

    /* The pointer on the plus, or Tab, shows the whole image. */
    .bfal-tile button { position: absolute; right: 5px; bottom: 5px; width: 30px; padding: 0; cursor: zoom-in; }
    .bfal-tile button::before { content: "+"; }
    .bfal-tile .bfal-enlarged { position: fixed; top: 12vh; right: 2vw; z-index: 999; display: none; width: 60vw; height: 78vh; background: #111e center / contain no-repeat; pointer-events: none; }
    .bfal-tile button:is(:hover, :focus-visible) + .bfal-enlarged { display: block; }
  </Style>
  <Style>
    .bfal:has(.bfal-lineup) { --bfal-side: 33%; --bfal-question: "Which of these is the same category?"; }
    .bfal:has(.bfal-lineup) .bfal-side:last-child, .bfal:has(.bfal-lineup) .lsf-choice:has([name=Yes]) { display: none; }
    .bfal:has(.bfal-lineup) .bfal-answers { position: relative; grid-area: 3 / 2 / 5 / 3; padding-bottom: 60px; }
    .bfal:has(.bfal-lineup) .lsf-choice:has([name=No]) { position: absolute; right: 50%; bottom: 0; }
    .bfal:has(.bfal-lineup) .lsf-choice:has([name^=Not]) { position: absolute; bottom: 0; left: 50%; }
    .bfal:has(.bfal-lineup) label:has([name=No]) .ant-radio + span { font-size: 0; }
    .bfal:has(.bfal-lineup) label:has([name=No]) .ant-radio + span::before { content: "None of these"; font-size: 20px; }
  </Style>
  <Style>
    .bfal:has(.bfal-sheet) { --bfal-side: 19%; --bfal-question: "Which of these belong? Mark those that do, or those that do not."; }
    .bfal-marks:not(:has(.bfal-sheet)), .bfal:has(.bfal-sheet) :is(.bfal-side:first-child, .bfal-naming) { display: none; }
    .bfal-marks { grid-area: 3 / 2; }
    .bfal:has(.bfal-sheet) .bfal-side { padding: 8px; }
    .bfal:has(.bfal-sheet) .bfal-class { grid-template: minmax(0, 3fr) / minmax(0, 1fr); grid-auto-rows: minmax(0, 2fr); }
    .bfal:has(.bfal-sheet) .bfal-examples { grid-template: repeat(2, minmax(0, 1fr)) / repeat(2, minmax(0, 1fr)); }
    .bfal:has(.bfal-sheet) .bfal-answers { grid-area: 4 / 2; }
    .bfal:has(.bfal-sheet) label:has([name=Yes], [name=No]) .ant-radio + span { font-size: 0; }
    .bfal:has(.bfal-sheet) label:has([name=Yes], [name=No]) .ant-radio + span span { visibility: hidden; }
    .bfal-answers .lsf-hint { visibility: visible; }
    .bfal:has(.bfal-sheet) label:has([name=Yes]) .ant-radio + span::before { content: "Only the marked belong"; font-size: 20px; }
    .bfal:has(.bfal-sheet) label:has([name=No]) .ant-radio + span::before { content: "All but the marked belong"; font-size: 20px; }
    /* With no mark, the buttons say outright what they mean. */
    .bfal:has(.bfal-sheet):not(:has(.bfal-marks :checked)) label:has([name=Yes]) .ant-radio + span::before { content: "None belongs"; }
    .bfal:has(.bfal-sheet):not(:has(.bfal-marks :checked)) label:has([name=No]) .ant-radio + span::before { content: "All belong"; }
  </Style>
  <View className="bfal-marks">
    <Choices name="marked" toName="sample" choice="multiple" value="$examples[4]" apiUrl="unused"/>
  </View>
</View>
