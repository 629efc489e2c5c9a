<View className="bfal">
  <Style>
    /* Hide the panels and tools for regions. */
    .lsf-sidepanels:has(.bfal) { padding: 0 !important; }
    .lsf-sidepanels:has(.bfal) .lsf-sidepanels__wrapper, .bfal .lsf-toolbar, .bfal .anticon-loading { display: none; }

    /* The images fill the height that the text leaves, so nothing scrolls. */
    .bfal { display: flex; flex-direction: column; gap: 8px; height: max(420px, 100vh - 134px); max-width: 1700px; margin: 0 auto; }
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

    /* A question that can merge two classes has a notice and a yellow background. */
    .bfal-notice :not(:empty) { padding: 3px 12px; border-radius: 99px; background: #ffc53d; color: #222 !important; }
    .bfal-notice:has(:empty) { display: none; }
    .bfal:has(.bfal-notice :not(:empty)) .bfal-side { background: #ffc53d33; }

    .bfal-answers { display: flex; justify-content: center; }
    .bfal-answers .lsf-choices { margin: 0; }
    .bfal-answers label { display: flex; justify-content: center; min-width: 180px; padding: 9px 20px; border: 1px solid #8888; border-radius: 10px; font-size: 20px; }
    .bfal-answers label:hover { background: #8888881c; }
    .bfal-answers label:has(:checked) { border-color: #4c5fa9; background: #4c5fa933; }
    .bfal-answers .lsf-hint { position: static; margin-left: 10px; font-size: 15px; vertical-align: baseline; opacity: 0.65; }

    /* Label Studio's own counter covers only the few queued tasks. The footer has the progress. */
    .lsf-editor:has(.bfal) .lsf-current-task__task-count { display: none; }
    .lsf-editor:has(.bfal) [data-testid=prev-task] { width: auto; padding-right: 8px; aspect-ratio: auto; }
    .lsf-editor:has(.bfal) [data-testid=prev-task]::after { content: "Back"; font-size: 15px; }
    .bfal-footer { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 20px; font-size: 14px; line-height: 20px; }
    .bfal-footer::before { content: var(--bfal-hint, "Ctrl + scroll zooms an image. Back reopens your last answer."); opacity: 0.75; }

    /* The buttons state their effect: Submit with no choice stores "not sure", and a stored answer cannot be skipped. */
    .lsf-editor:has(.bfal) button[name=submit] { gap: 0; width: auto; min-width: 150px; }
    .lsf-editor:has(.bfal):not(:has(.bfal-answers :checked)) button[name=submit]::after { content: "“Not sure”"; padding-right: 8px; }
    .lsf-editor:has(.bfal):has([data-testid=bottombar-update-button]) [aria-label=skip-task] { display: none; }
    .lsf-editor:has(.bfal):has([data-testid=bottombar-update-button]:enabled) .bfal-footer::before { content: "A change counts only after you press Update."; padding: 0 12px; border-radius: 99px; background: #ffc53d; color: #222; opacity: 1; }

    /* A page with an image that failed to load cannot be answered. */
    .bfal-failed, .bfal:has(.bfal-large [class^="error--"]) .bfal-answers, .lsf-editor:has(.bfal-large [class^="error--"]) button[name="submit"] { display: none; }
    /* Nor can a lineup or sheet, in a tab that loaded this template before the switch to mixed pages. */
    .lsf-editor:not(:has(.bfal-marks)):has(.bfal-large:empty) :is(.bfal-answers, button[name=submit]) { display: none; }
    .bfal:has(.bfal-large [class^="error--"]) .bfal-failed, .bfal:not(:has(.bfal-marks)):has(.bfal-large:empty) .bfal-failed { display: block; padding: 12px; border-radius: 10px; background: #ffc53d33; text-align: center; }
  </Style>
  <View className="bfal-question">
    <Header value="Are these the same category?" size="3" style="margin: 0"/>
    <View className="bfal-notice"><Header value="$notice" size="5" style="margin: 0; font-size: 16px"/></View>
    <Header value="$instruction" size="5" style="margin: 0; font-size: 17px; font-weight: 400"/>
  </View>
  <View className="bfal-pair">
    <View className="bfal-side">
      <Header value="$query_caption" size="5" style="margin: 0; font-size: 16px"/>
      <View className="bfal-large"><Image name="query" value="$query" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="true" zoomControl="false" selectionControl="false"/></View>
      <View className="bfal-naming">
        <Style>
          .bfal-naming { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 4px 10px; align-items: center; }
          .bfal-naming :has(+ .lsf-taxonomy) { grid-column: 1 / -1; }
          .bfal-naming .lsf-taxonomy, .bfal-naming .ant-form-item { margin: 0; }
        </Style>
        <Header value="Optional: name the class of this image" size="5" style="margin: 0; font-size: 15px; font-weight: 400"/>
        <Taxonomy name="picked_class" toName="query" value="$classes" maxUsages="1" minWidth="100%" placeholder="Pick a class"/>
        <TextArea name="typed_class" toName="query" rows="1" maxSubmissions="1" editable="true" placeholder="Or type a new name"/>
      </View>
    </View>
    <View className="bfal-side">
      <Header value="$sample_caption" size="5" style="margin: 0; font-size: 16px"/>
      <View className="bfal-class">
        <View className="bfal-large"><Image name="sample" value="$sample" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="true" zoomControl="false" selectionControl="false"/></View>
        <View className="bfal-examples">
          <Image name="example_1" value="$examples[0]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="true" zoomControl="false" selectionControl="false"/>
          <Image name="example_2" value="$examples[1]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="true" zoomControl="false" selectionControl="false"/>
          <Image name="example_3" value="$examples[2]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="true" zoomControl="false" selectionControl="false"/>
        </View>
      </View>
    </View>
  </View>
  <View className="bfal-answers">
    <Choices name="same" toName="query" choice="single-radio" showInline="true">
      <Choice value="Yes" alias="yes" hotkey="y"/>
      <Choice value="No" alias="no" hotkey="n"/>
      <Choice value="Not sure" alias="unsure" hotkey="u"/>
    </Choices>
  </View>
  <View className="bfal-failed">
    <Header value="An image did not load, so do not answer. Reload the page, or press Skip." size="5" style="margin: 0; font-size: 17px"/>
  </View>
  <View className="bfal-footer"><Header value="$progress" size="5" style="margin: 0; font-size: 14px; line-height: 20px"/></View>
</View>
