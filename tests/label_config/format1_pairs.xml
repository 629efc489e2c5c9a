<View className="bfal">
  <Style>
    /* Panels and tools for regions have no use here. */
    .lsf-sidepanels:has(.bfal) { padding: 0 !important; }
    .lsf-sidepanels:has(.bfal) .lsf-sidepanels__wrapper, .bfal .lsf-toolbar { display: none; }

    /* The images take the height that the text leaves, so nothing scrolls. */
    .bfal { display: flex; flex-direction: column; gap: 12px; height: max(420px, 100vh - 138px); max-width: 1700px; margin: 0 auto; }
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
  </Style>
  <View className="bfal-question">
    <Header value="Are these the same category?" size="3" style="margin: 0"/>
    <View className="bfal-notice"><Header value="$notice" size="5" style="margin: 0; font-size: 16px"/></View>
    <Header value="$instruction" size="5" style="margin: 0; font-size: 17px; font-weight: 400"/>
  </View>
  <View className="bfal-pair">
    <View className="bfal-side">
      <Header value="$query_caption" size="5" style="margin: 0; font-size: 16px"/>
      <Image name="query" value="$query" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
    </View>
    <View className="bfal-side">
      <Header value="$sample_caption" size="5" style="margin: 0; font-size: 16px"/>
      <View className="bfal-class">
        <Image name="sample" value="$sample" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
        <View className="bfal-examples">
          <Image name="example_1" value="$examples[0]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
          <Image name="example_2" value="$examples[1]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
          <Image name="example_3" value="$examples[2]" height="100%" maxWidth="100%" defaultZoom="fit" horizontalAlignment="center" verticalAlignment="center" zoom="false" zoomControl="false" selectionControl="false"/>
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
</View>
