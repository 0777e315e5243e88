/* A GStreamer plug-in with NVIDIA's element names, properties and caps, and software elements inside them.
 *
 * As on a Jetson, frames leave the decoder and the camera as video/x-raw(memory:NVMM), which only nvvidconv takes,
 * and that gives no format of three bytes a pixel. With disable-dpb, a stream with B-frames is an error here; the
 * hardware would show its frames in the wrong order. STANDIN_CSI_SENSORS is the number of cameras, by default 1.
 * The decoder marks the frame numbered STANDIN_CORRUPT_FRAME as corrupted, as V4L2's error flag would.
 */
#include <gst/base/gstbasetransform.h>
#include <gst/gst.h>
#include <stdlib.h>

#define NVMM "memory:NVMM"
#define PACKAGE "standins"
#define IN_NVMM "video/x-raw(" NVMM "), format={NV12, I420, Y42B, Y444}"
#define CONVERTED "video/x-raw, format={I420, UYVY, YUY2, YVYU, NV12, NV16, NV24, GRAY8, BGRx, RGBA, Y42B, Y444}"
#define COMPRESSED \
    "video/x-h264, stream-format=byte-stream, alignment=au; video/x-h265, stream-format=byte-stream, alignment=au; " \
    "image/jpeg"

static void add_template(gpointer class, const char *name, GstPadDirection direction, const char *caps) {
    GstCaps *parsed = gst_caps_from_string(caps);
    gst_element_class_add_pad_template(class, gst_pad_template_new(name, direction, GST_PAD_ALWAYS, parsed));
    gst_caps_unref(parsed);
}

/* Passes buffers on untouched, and puts the NVMM mark on their caps or takes it off. */
typedef GstBaseTransform Relabel;
typedef GstBaseTransformClass RelabelClass;
G_DEFINE_TYPE(Relabel, relabel, GST_TYPE_BASE_TRANSFORM)

static GstCaps *relabelled(GstBaseTransform *self, GstPadDirection direction, GstCaps *caps, GstCaps *filter) {
    gboolean marks = g_str_equal(GST_OBJECT_NAME(self), "mark") == (direction == GST_PAD_SINK);
    GstCaps *other = gst_caps_copy(caps);
    gst_caps_set_features_simple(other, marks ? gst_caps_features_new(NVMM, NULL) : NULL);
    if (filter) gst_caps_take(&other, gst_caps_intersect_full(filter, other, GST_CAPS_INTERSECT_FIRST));
    return other;
}

static void relabel_class_init(RelabelClass *class) {
    gst_element_class_set_static_metadata(GST_ELEMENT_CLASS(class), "relabel", "Filter", "A stand-in's part", "Abreast");
    add_template(class, "sink", GST_PAD_SINK, "video/x-raw(ANY)");
    add_template(class, "src", GST_PAD_SRC, "video/x-raw(ANY)");
    class->transform_caps = relabelled;
}

static void relabel_init(Relabel *self) { gst_base_transform_set_passthrough(self, TRUE); }

enum { MJPEG = 1, DISABLE_DPB, SENSOR_ID, PROPERTIES };

typedef struct {
    GstBin bin;
    gint values[PROPERTIES];
    gboolean is_filled;
    GstClockTime latest;
    gint frames;
} StandIn;

static void set_property(GObject *object, guint id, const GValue *value, GParamSpec *spec G_GNUC_UNUSED) {
    ((StandIn *)object)->values[id] = id == SENSOR_ID ? g_value_get_int(value) : g_value_get_boolean(value);
}

static void describe(gpointer class, const char *takes, const char *gives) {
    gst_element_class_set_static_metadata(class, "stand-in", "Generic", "In the place of NVIDIA's", "Abreast");
    if (takes) add_template(class, "sink", GST_PAD_SINK, takes);
    add_template(class, "src", GST_PAD_SRC, gives);
    G_OBJECT_CLASS(class)->set_property = set_property;
}

static void add_pads(gpointer self) {
    for (GList *each = gst_element_get_pad_template_list(self); each; each = each->next) {
        const char *name = GST_PAD_TEMPLATE_NAME_TEMPLATE(each->data);
        gst_element_add_pad(self, gst_ghost_pad_new_no_target_from_template(name, each->data));
    }
}

static void fill(gpointer self, const char *description) {
    GstElement *inside = gst_parse_bin_from_description(description, TRUE, NULL);
    gst_bin_add(self, inside);
    for (GList *each = GST_ELEMENT_PADS(self); each; each = each->next) {
        gst_ghost_pad_set_target(each->data, gst_element_get_static_pad(inside, GST_PAD_NAME(each->data)));
    }
    gst_element_sync_state_with_parent(inside);
    ((StandIn *)self)->is_filled = TRUE;
}

typedef StandIn Decoder;
typedef GstBinClass DecoderClass;
G_DEFINE_TYPE(Decoder, decoder, GST_TYPE_BIN)

static GstPadProbeReturn enter_decoder(GstPad *pad G_GNUC_UNUSED, GstPadProbeInfo *info, gpointer data) {
    Decoder *self = data;
    if (info->type & GST_PAD_PROBE_TYPE_BUFFER) {
        GstClockTime pts = GST_BUFFER_PTS(GST_PAD_PROBE_INFO_BUFFER(info));
        if (self->values[DISABLE_DPB] && pts < self->latest) {
            GST_ELEMENT_ERROR(self, STREAM, DECODE, ("disable-dpb is set, and the stream has B-frames"), (NULL));
        }
        self->latest = pts;
    } else if (GST_EVENT_TYPE(info->data) == GST_EVENT_CAPS && !self->is_filled) {
        GstCaps *caps;
        gst_event_parse_caps(info->data, &caps);
        const char *kind = gst_structure_get_name(gst_caps_get_structure(caps, 0));
        if (g_str_equal(kind, "image/jpeg") != self->values[MJPEG]) {
            GST_ELEMENT_ERROR(self, STREAM, DECODE, ("mjpeg must be set for JPEG, and only for it"), (NULL));
        }
        fill(self, self->values[MJPEG]                 ? "jpegdec ! standinrelabel name=mark"
                   : g_str_equal(kind, "video/x-h264") ? "avdec_h264 max-threads=1 ! standinrelabel name=mark"
                                                       : "avdec_h265 max-threads=1 ! standinrelabel name=mark");
    }
    return GST_PAD_PROBE_OK;
}

static GstPadProbeReturn leave_decoder(GstPad *pad G_GNUC_UNUSED, GstPadProbeInfo *info, gpointer self) {
    const char *corrupt = getenv("STANDIN_CORRUPT_FRAME");
    if (corrupt && ((Decoder *)self)->frames++ == atoi(corrupt)) GST_BUFFER_FLAG_SET(info->data, GST_BUFFER_FLAG_CORRUPTED);
    return GST_PAD_PROBE_OK;
}

static void decoder_class_init(DecoderClass *class) {
    describe(class, COMPRESSED, IN_NVMM);
    GObjectClass *object = G_OBJECT_CLASS(class);
    g_object_class_install_property(object, MJPEG, g_param_spec_boolean("mjpeg", "", "", FALSE, G_PARAM_WRITABLE));
    g_object_class_install_property(
        object, DISABLE_DPB, g_param_spec_boolean("disable-dpb", "", "", FALSE, G_PARAM_WRITABLE));
}

static void decoder_init(Decoder *self) {
    add_pads(self);
    GstPadProbeType kinds = GST_PAD_PROBE_TYPE_BUFFER | GST_PAD_PROBE_TYPE_EVENT_DOWNSTREAM;
    gst_pad_add_probe(GST_ELEMENT(self)->sinkpads->data, kinds, enter_decoder, self, NULL);
    gst_pad_add_probe(GST_ELEMENT(self)->srcpads->data, GST_PAD_PROBE_TYPE_BUFFER, leave_decoder, self, NULL);
}

typedef StandIn Converter;
typedef GstBinClass ConverterClass;
G_DEFINE_TYPE(Converter, converter, GST_TYPE_BIN)

static void converter_class_init(ConverterClass *class) { describe(class, IN_NVMM, CONVERTED); }

static void converter_init(Converter *self) {
    add_pads(self);
    fill(self, "standinrelabel name=unmark ! videoscale add-borders=false ! videoconvert "
               "! capsfilter caps=\"" CONVERTED "\"");
}

typedef StandIn Sensor;
typedef GstBinClass SensorClass;
G_DEFINE_TYPE(Sensor, sensor, GST_TYPE_BIN)

static GstStateChangeReturn start_sensor(GstElement *element, GstStateChange change) {
    const char *sensors = getenv("STANDIN_CSI_SENSORS");
    if (change == GST_STATE_CHANGE_NULL_TO_READY && ((Sensor *)element)->values[SENSOR_ID] >= (sensors ? atoi(sensors) : 1)) {
        g_print("Error generated. Invalid camera device specified\n");
        GST_ELEMENT_ERROR(element, RESOURCE, NOT_FOUND, ("Invalid camera device specified"), (NULL));
        return GST_STATE_CHANGE_FAILURE;
    }
    return GST_ELEMENT_CLASS(sensor_parent_class)->change_state(element, change);
}

static void sensor_class_init(SensorClass *class) {
    describe(class, NULL, "video/x-raw(" NVMM "), format=NV12");
    GST_ELEMENT_CLASS(class)->change_state = start_sensor;
    g_object_class_install_property(
        G_OBJECT_CLASS(class), SENSOR_ID, g_param_spec_int("sensor-id", "", "", 0, 255, 0, G_PARAM_WRITABLE));
}

static void sensor_init(Sensor *self) {
    add_pads(self);
    fill(self, "videotestsrc is-live=true pattern=ball ! standinrelabel name=mark");
}

static gboolean register_elements(GstPlugin *plugin) {
    return gst_element_register(plugin, "standinrelabel", GST_RANK_NONE, relabel_get_type()) &&
           gst_element_register(plugin, "nvv4l2decoder", GST_RANK_NONE, decoder_get_type()) &&
           gst_element_register(plugin, "nvvidconv", GST_RANK_NONE, converter_get_type()) &&
           gst_element_register(plugin, "nvarguscamerasrc", GST_RANK_NONE, sensor_get_type());
}

GST_PLUGIN_DEFINE(1, 20, nvstandins, "Stand-ins for NVIDIA's elements", register_elements, "1", "unknown", PACKAGE, "Abreast")
