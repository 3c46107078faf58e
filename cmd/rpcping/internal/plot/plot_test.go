package plot

import (
	"encoding/xml"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func chartOf(values ...float64) Chart {
	chart := Chart{YFormat: func(v float64) string { return fmt.Sprint(v) }, Series: make([]Series, 1)}
	for i, v := range values {
		chart.XTicks = append(chart.XTicks, Tick{At: float64(i)})
		chart.Series[0].Points = append(chart.Series[0].Points, Point{float64(i), v})
	}
	return chart
}

func TestAxisSpansTheData(t *testing.T) {
	for _, test := range []struct{ values, want []float64 }{
		{[]float64{3, 9}, []float64{0, 2, 4, 6, 8, 10}},
		{[]float64{3, 900}, []float64{1, 10, 100, 1000}},
		{[]float64{0, 900}, []float64{0, 200, 400, 600, 800, 1000}},
	} {
		chart := chartOf(test.values...)
		if got, _ := chart.yAxis(); !slices.Equal(got, test.want) {
			t.Errorf("ticks for %v = %v; want %v", test.values, got, test.want)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	const title = `</text><script>&"`
	svg := (&Figure{Title: title, Notes: []string{"\x00\x1b"}, Charts: []Chart{chartOf(0), chartOf(5), chartOf(1, 1e9)}}).SVG()
	var document struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal(svg, &document); err != nil || document.Texts[0] != title {
		t.Errorf("the document has the texts %q, %v", document.Texts, err)
	}
	if text := string(svg); strings.Contains(text, "NaN") || strings.Contains(text, "Inf") {
		t.Errorf("a place is not a number:\n%s", svg)
	}
}
