<View className="bfal">
  <Header value="$question" size="3"/>
  <Header value="$instruction" size="5"/>
  <Image name="query" value="$query"/>
  <Image name="sample" value="$sample"/>
  <Choices name="same" toName="query" choice="single-radio" showInline="true">
    <Choice value="Yes" alias="yes" hotkey="y"/>
    <Choice value="No" alias="no" hotkey="n"/>
    <Choice value="Not sure" alias="unsure" hotkey="u"/>
  </Choices>
</View>
