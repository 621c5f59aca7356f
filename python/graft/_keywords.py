ModelOptions = TrainOptions = EvalOptions = ExportOptions = RowSamplingOptions = SamplingOptions = dict
